from refkern.cli import main

main()
