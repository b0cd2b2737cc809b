"""Shows runs: one self-contained HTML page about them, or a video of an agent."""

from trustclip.report.writing import write_report, write_video

__all__ = ["write_report", "write_video"]
