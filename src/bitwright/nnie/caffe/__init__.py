"""The two files of a Caffe model."""
