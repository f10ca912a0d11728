"""Framework models as plain trees of arrays. A framework is imported only once it is in use."""
