from oomwise.simulate.fit.allocations import RehearsalDevice

RehearsalLedger = RehearsalDevice  # MOVED
