"""The LMDB back end: a log in a directory, shared by the processes of one machine."""
