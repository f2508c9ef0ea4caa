kind: command
name: plain
command: [python, plain-program.py, --epochs, 40]
budget: {max_time: 6h}
