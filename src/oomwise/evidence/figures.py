from oomwise.evidence.oom_figures import OomFigures

Figures = OomFigures  # MOVED
