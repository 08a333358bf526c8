"""Small Linen networks, and the gradient step that trains them."""
