"""One file for each kind of layer in the compiled engine: its passes, relevance and export."""
