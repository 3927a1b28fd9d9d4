"""The write-once object store: its interface, a folder, and an S3 bucket."""
