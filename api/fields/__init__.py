"""The fields of a request that all APIs share."""
