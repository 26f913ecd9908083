"""Turns evidence into a verdict.

`recording/`, `logs/`, `snapshots/` and `fit/` build a view of each kind of evidence, `causes/` read those views, and
`verdicts/` put the findings in order.
"""
