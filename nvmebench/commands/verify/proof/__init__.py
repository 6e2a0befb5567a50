"""`verify --checkpoint`: does a job resume exactly, and export its true weights?"""
