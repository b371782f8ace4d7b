"""Blockwise execution: partitioning of rows, worker threads and reusable buffers."""
