"""The five stages, as plain functions over the store.

Each takes the services and the chain so far, says what its result depends on, and returns the
artifacts that it built or found. The code that does the work is imported only when there is work
to do, so a repeated run never imports torch.
"""
