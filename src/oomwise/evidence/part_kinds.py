"""The words in which a recording says what a part of memory is. A pasted error loads these, and not the records."""

ATTENTION_CACHE = "attention cache"  # a role
# Holders that have no name in the source.
HANDLED_ERROR, BEING_BUILT = "<the error being handled>", "<a collection being built>"
# A part's `need`: no path through the source reads it again; or no code of the training step does.
DEAD, UNREAD = "dead", "unread"
# An activation's `purpose`: gradients only of inputs; only of weights that no optimizer has; or none at all, as no
# line of the source leads from its holders to a loss.
FOR_INPUTS, FOR_UNTRAINED, FOR_NO_LOSS = "inputs", "untrained", "no loss"
# The role of all that nothing holds, where torch does not show what a graph has saved.
HIDDEN_ACTIVATIONS = "activations and temporaries"
