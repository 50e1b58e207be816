"""The kernels. Each handles one item of work, and adds floats in an order that no other item can change."""
