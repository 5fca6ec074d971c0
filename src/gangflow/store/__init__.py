"""Everything that a run leaves behind, in a folder, a bucket or the launcher's relay.

base, folder, bucket, relay   the interface, and its three implementations
location                      from settings to a store
records, runs                 JSON records, and the layout of a run's folder
catalog, lookup, index, tags  listing and finding runs
lease, warm                   which launcher has a run, and which run has idle pods
blobs, archives, included     values, code and files, stored by content
checkpoints, mentions         a step's checkpoints, and the search for references to them
cuts, snapshots               a script's durable folders, in the present format and the first
logs/                         what tasks print
gc/                           deleting all of that
"""
