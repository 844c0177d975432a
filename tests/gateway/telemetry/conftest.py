import os

# Other tests of this process fork, and gRPC's handlers would then run in each child.
os.environ["GRPC_ENABLE_FORK_SUPPORT"] = "0"
