from shardsage.cli import main

main()
