"""One file for each kind of layer: its compiled passes, torch form, relevance and export."""
