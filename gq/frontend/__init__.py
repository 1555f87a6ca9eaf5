"""Building, inspecting and running graphs by hand, under the names that Relay gave these things."""
