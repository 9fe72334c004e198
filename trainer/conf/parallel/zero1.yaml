name: zero1
