"""Shows runs: one self-contained HTML page about them or about a study, or a video of an agent."""

from trustclip.report.writing import write_report, write_saliency, write_video

__all__ = ["write_report", "write_saliency", "write_video"]
