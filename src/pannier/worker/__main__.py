"""`python -m pannier.worker`: a worker on standard input and output, or an RPC node."""

import sys


def main() -> None:
    if sys.argv[1:2] == ["node"]:
        from pannier.worker.node import serve_node

        serve_node(host=sys.argv[2], port=int(sys.argv[3]), threads=int(sys.argv[4]))
    else:
        from pannier.worker.process import serve

        serve()


main()
