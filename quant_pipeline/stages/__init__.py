"""Each step's cache key and cached artifacts. Start reading at `pipeline.py`.

A stage takes the services and the chain so far, declares what its result depends on, and returns
the artifacts that it built or found in the store. The code that does the work is imported only on
a cache miss, so a repeated run never imports torch.
"""
