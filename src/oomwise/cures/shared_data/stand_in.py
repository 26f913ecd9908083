from oomwise.cures.shared_data.dataset_lists import CopyOnWriteList, ReleasingCollate

StandIn = CopyOnWriteList  # MOVED
Collate = ReleasingCollate  # MOVED
