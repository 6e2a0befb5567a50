"""The processes between nvmebench and a trial launch. They guard the user's files, and end the job when nvmebench ends.

`main` is the keeper, which only waits and cleans up. Its child, the `starter`, starts the job and is its parent. Under
the kernel guard the starter builds a `view` of the file systems, and under the Python guard it runs a `write_filter`.
"""
