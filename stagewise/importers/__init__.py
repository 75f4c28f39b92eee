"""`stagewise import`: writes a pipeline from another system's description of one."""
