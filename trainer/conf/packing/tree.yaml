name: tree
