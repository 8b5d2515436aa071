"""A Dask worker receives each shared resource once."""

import numpy as np
import pytest

from xaudit.execution.cluster import PayloadLostError, ScatteredPayload
from xaudit.execution.factory import open_executor
from xaudit.execution.shared import SharedResource

distributed = pytest.importorskip("distributed")

PAYLOAD_BYTES = 2**20


class LargeResource(SharedResource):
    def __init__(self):
        self.values = np.ones(PAYLOAD_BYTES // 8)


def wait_for_other_worker(resource, barrier_name, index):
    distributed.Event(f"{barrier_name}-{index}").set()
    assert distributed.Event(f"{barrier_name}-{1 - index}").wait(30)
    return resource.values.sum()


def count_large_transfers(dask_worker):
    return sum(entry["total"] >= PAYLOAD_BYTES for entry in dask_worker.transfer_outgoing_log)


def test_resource_is_sent_once_per_worker_when_memory_manager_runs():
    resource = LargeResource()
    with (
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        ) as cluster,
        distributed.Client(cluster) as client,
        open_executor(None, None, client) as executor,
    ):
        transfer_counts = []
        for round_index in range(3):
            units = [(resource, f"round-{round_index}", index) for index in range(2)]
            assert executor.run_units(wait_for_other_worker, units, True) == [2**17] * 2
            transfer_counts.append(sum(client.run(count_large_transfers).values()))
            client.amm.run_once()
        assert transfer_counts == [2, 2, 2]
        with pytest.raises(PayloadLostError):
            client.submit(ScatteredPayload("lost").read_bytes).result()
