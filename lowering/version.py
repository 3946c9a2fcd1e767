"""The version of nxpu, which every model records."""

VERSION = "0.1.0"
