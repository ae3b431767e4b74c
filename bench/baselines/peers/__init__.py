"""Other streaming readers, as `bench.epoch` runs them. They import nothing of ocularshards.

LitData and Mosaic Streaming run in an environment of their own, which `--peers-python` names:

    pip install litdata mosaicml-streaming simplejpeg

Run as a module, each of these two writes the crops of a set in its own format.
"""
