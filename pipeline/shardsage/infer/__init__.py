"""Every node's embedding, layer by layer and partition by partition."""
