"""The cures. None of them changes the mathematics of a run without saying so."""
