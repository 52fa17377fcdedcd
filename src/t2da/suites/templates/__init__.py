"""Model-written instruction templates. Their strings are training data: an edit changes results."""
