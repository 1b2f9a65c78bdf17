"""Reading and writing of table files. `nearkin._io.read` and `nearkin._io.write` are the entry points.

`formats` has one reader for each file format. Parquet, ARFF and JSON lines define their columns explicitly. Delimited
text and workbooks are first read into a grid of cells, in which `layout` detects the header, footer and total rows.
"""
