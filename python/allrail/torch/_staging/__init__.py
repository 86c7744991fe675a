"""Moves accelerators' tensors through pinned host memory, a piece at a time.

The host drives everything. A call first waits for the work that was on the caller's stream, and
ends only when its last copy has. So no stream ever waits for the network, a finished call's result
is visible on all streams, and holding its tensors until then keeps the allocator from reusing them.
"""
