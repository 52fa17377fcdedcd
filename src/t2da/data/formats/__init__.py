"""One module per format. Each yields `Table`s, and is imported only when a source needs it."""
