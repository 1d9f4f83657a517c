"""A three-node cluster. Prints its address and raylet pids, and removes the nodes whose indices it reads from stdin."""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    node_options = {"object_store_memory": 2**27, "include_dashboard": False}
    nodes = [cluster.add_node(num_cpus=0, _system_config={"health_check_period_ms": 1000}, **node_options)]
    nodes += [cluster.add_node(num_cpus=1, **node_options) for _ in range(2)]
    print(cluster.address, *(node.all_processes["raylet"][0].process.pid for node in nodes), flush=True)
    for line in sys.stdin:
        cluster.remove_node(nodes[int(line)], allow_graceful=False)
        print("removed", flush=True)
    cluster.shutdown()
