"""The index that serves a crew's list under any filter. `store.lists` has one for each list.

An index holds nothing that can't be worked out again. A writer only notes that an item is *due*. Whoever next
catches up, a worker or a reader, reads the item as it then is, and files it. So writes that are repeated, or
arrive out of order, do no harm.
"""
