"""Runs a Ray cluster of two one-CPU nodes on loopback until stdin closes. Prints its address."""

import sys

from ray._private.node import Node
from ray.cluster_utils import Cluster

# That process asks cloud providers' metadata addresses where it runs, even with reporting off.
Node.start_api_server = lambda *arguments, **keywords: None

cluster = Cluster()
for _ in range(2):
    cluster.add_node(node_ip_address="127.0.0.1", no_monitor=True)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
