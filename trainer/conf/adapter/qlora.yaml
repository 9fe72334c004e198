name: qlora
