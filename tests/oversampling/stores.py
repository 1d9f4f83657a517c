import numpy as np

from tmlc_dist.support.row_store import RowStore


def create_store(rows, budget=np.inf):
    store = RowStore(np.zeros(len(rows), int), np.ones(len(rows), bool), rows.shape[1], budget, None)
    store.write(np.arange(len(rows)), rows.astype(np.float32))
    return store
