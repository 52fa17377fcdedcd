"""The language stage: the text encoder, alignment, slot filling and refusal."""
