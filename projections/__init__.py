"""Pure folds of the log, and the views kept from them."""
