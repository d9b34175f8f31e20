"""Reports what a job sent, how long that took and what it trained, as a table, a page or JSON.

Start reading at `summary.py`, which adds up the journal. `table.py` and `page.py` show the summary.
"""
