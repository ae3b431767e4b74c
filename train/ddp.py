"""Train on any number of GPUs or nodes: torchrun --nproc-per-node 8 train/ddp.py --data SET --out RUN"""

from ocularshards.cli.runs import train

if __name__ == "__main__":
    train()
