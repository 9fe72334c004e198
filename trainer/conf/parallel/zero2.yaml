name: zero2
