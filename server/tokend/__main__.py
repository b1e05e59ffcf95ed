from tokend.process.cli import main

main()
