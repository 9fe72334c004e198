name: hsdp
