"""The rehearsal behind `oomwise fit`: the script runs, and what depends on its weights is not computed."""
