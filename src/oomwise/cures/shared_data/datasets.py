from oomwise.cures.shared_data import dataset_lists

Found = dataset_lists.DatasetList  # MOVED
large_lists = dataset_lists.large_lists  # MOVED
