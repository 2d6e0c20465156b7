# One machine. Clients use http://127.0.0.1:2000/v1. docs/configuration.md explains every setting.

listen: 127.0.0.1:2000

servers:
  main:
    device: gpu
    require_gpu: false                 # take this line out on a machine with a GPU, so that losing it is an error
    presets: single.ini
