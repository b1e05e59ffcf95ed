"""Front ends. They translate between a wire format and the service, and decide nothing."""
