"""`recheck`: has a drive become slower since a stored run?"""
